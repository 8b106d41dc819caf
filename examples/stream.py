"""Streams a chat answer: python examples/stream.py [MODEL]"""

import sys

from warploom import LLM, SamplingParams

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
messages = [{"role": "user", "content": "What is the capital of France?"}]
for piece in llm.stream(messages, SamplingParams(max_tokens=32, temperature=0)):
    print(piece.text, end="", flush=True)
print()
