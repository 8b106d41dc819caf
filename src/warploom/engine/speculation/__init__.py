"""Speculative decoding: a step verifies a draft of each request's next tokens, and keeps what it would have drawn.

A position's noise depends only on the seed and the position. So a token is drawn after each token of a draft as usual,
and the draft is accepted as far as it equals those. The host chooses only how long drafts are. Their tokens, and how
many were accepted, stay on the device, so a step can start before the one before is read.
"""
