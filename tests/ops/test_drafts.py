"""Acceptance, n-gram lookup, and the inputs that come from a history."""

import random

import pytest
import torch

from tests.ops.harness import assert_same, targets
from warploom.ops.drafts import accept_drafts, gather_drafts
from warploom.ops.drafts.call import CURSOR_FIELDS, LENGTH, LONGEST_NGRAM, MAX_WIDTH, Accept, Gather

UNSET, PAGE = -7, 8
every_backend = targets(torch.float32)


def accepting(target, texts, drawn, width, drafts=None):
    """Row r has line `len(texts) - r`. `drawn` has each row's real tokens."""
    drafts, lines = drafts or [[] for _ in texts], range(len(texts), 0, -1)
    tokens = torch.full((len(texts) + 1, max(map(len, texts)) + 400), UNSET, dtype=torch.int32)
    for line, text, draft in zip(lines, texts, drafts, strict=True):
        tokens[line, :len(text) + len(draft)] = torch.tensor(text + draft)
    cursors = torch.zeros((len(tokens), CURSOR_FIELDS), dtype=torch.int32)
    report = torch.full((len(texts), 2), UNSET, pin_memory=target.device == "cuda")
    call = Accept(
        tokens.to(target.device), cursors.to(target.device), target.tensor(lines, torch.int64), *[None] * 2,
        target.tensor(range(0, (len(texts) + 1) * width, width), torch.int64), True, None, report
    )
    return next_step(target, call, texts, drawn)


def next_step(target, call, texts, drawn):
    kv_lens = [len(text) + len(own) - 1 for text, own in zip(texts, drawn, strict=True)]
    padded = [token for own in drawn for token in [3] * (int(call.draw_offsets[1]) - len(own)) + own]
    counts, kv_lens, padded = (target.tensor(each, torch.int64) for each in ([*map(len, drawn)], kv_lens, padded))
    return call._replace(counts=counts, kv_lens=kv_lens, drawn=padded)


def gathering(target, call, shift):
    rows, pages = len(call.lines), call.tokens.shape[1] // PAGE
    table = torch.randperm(2 * (rows + 1) * pages).view(2, rows + 1, pages).to(target.device)
    outputs = torch.full((6, int(call.draw_offsets[-1])), UNSET, device=target.device)
    return Gather(
        call.tokens, call.cursors, call.lines, call.counts, call.draw_offsets, call.draw_offsets, table, PAGE, shift,
        *outputs[:3], outputs[3:5], outputs[5, :rows]
    )


def run(target, call):
    """The report, and each row's next draft."""
    target(accept_drafts, call)
    lengths = call.cursors[call.lines, LENGTH].tolist()  # It waits for the report too.
    drafts = [call.tokens[line, at:at + MAX_WIDTH].tolist() for line, at in zip(call.lines, lengths, strict=True)]
    return call.report.tolist(), drafts


def longest_match(text, end):
    count = 0
    while count < end and text[end - 1 - count] == text[-1 - count]:
        count += 1
    return count


@every_backend
def test_a_draft_is_kept_as_far_as_it_was_drawn(target):
    drafts = [[4, 5, 6], [4, 5, 6], [4, 5, 6], [4], [], [4, 5, 6], [4]]
    drawn = [[4, 5, 6, 7], [4, 9, 6, 7], [9, 5, 6, 7], [4, 8], [8], [4, 5, -1, 7], [-1, 5]]
    call = accepting(target, [[1, 2]] * len(drafts), drawn, 4, drafts)._replace(looks_up=False)
    assert [accepted for accepted, _ in run(target, call)[0]] == [3, 1, 0, 1, 0, 1, 0]
    kept = [[4, 5, 6, 7], [4, 9, -1, -1], [9, -1, -1, -1], [-1, -1, 4, 8], [-1, -1, -1, 8], [4, 5, -1, -1], [-1] * 4]
    assert call.drawn.view(-1, 4).tolist() == kept
    texts = [call.tokens[line, :call.cursors[line, LENGTH]].tolist() for line in call.lines]
    assert texts == [[1, 2, *new] for new in ([4, 5, 6, 7], [4, 9], [9], [4, 8], [8], [4, 5], [0])]
    assert (call.tokens[0] == UNSET).all()


@every_backend
def test_a_draft_follows_the_longest_match_and_of_those_the_latest(target):
    far, run_up = [*range(100, 5000)], [*range(10, 10 + LONGEST_NGRAM)]
    texts = [[1, 2, 3, 7, 2, 3, 8, 1, 2], [3, 7, 3, 8, 9], [1, 2], [3], [1, 3, *far, 2, 3, 9, 1], [*far, 4, 3, 6, 4]]
    texts += [[1, *run_up, 3, 7, 2, *run_up, 3, 8, 1, *run_up]]
    call = accepting(target, texts, [[3]] * len(texts), 1)
    report, drafts = run(target, call._replace(counts=call.kv_lens))  # As the last chunks of prompts.
    assert [matched for _, matched in report] == [3, 1, 0, 1, 2, 2, LONGEST_NGRAM]
    expected = [[7, 2, 3, 8, 1, 2, 3], [8, 9, 3], [3], [3], far, [6, 4, 3], [8, 1, *run_up]]
    assert drafts == [(each * MAX_WIDTH)[:MAX_WIDTH] for each in expected]


@every_backend
@pytest.mark.parametrize("width", [1, 5, MAX_WIDTH])
def test_steps_in_a_row_keep_to_a_longest_match(target, width):
    rng = random.Random(width)
    texts = [rng.choices(range(3), k=length) for length in (1, 40)]
    call, drafts = accepting(target, texts, [[0], [0]], width), [[0], [0]]
    for step in range(12):
        counts = [rng.randint(1, width) if step else 1 for _ in texts]
        drawn = [
            [token if rng.random() < 0.85 else rng.randrange(3) for token in draft[:count]]
            for draft, count in zip(drafts, counts, strict=True)
        ]
        report, new_drafts = run(target, next_step(target, call, texts, drawn))
        for text, own, draft, (accepted, matched), new in zip(texts, drawn, drafts, report, new_drafts, strict=True):
            assert own[:accepted] == draft[:accepted]
            assert accepted == len(own) - 1 or own[accepted] != draft[accepted]
            text += own[:accepted + 1]
            matches = {end: min(longest_match(text, end), LONGEST_NGRAM) for end in range(1, len(text))}
            assert min(matched, LONGEST_NGRAM) == max(matches.values())
            best = [end for end, count in matches.items() if count == max(matches.values())]
            assert new in [(text[end:] * MAX_WIDTH)[:MAX_WIDTH] for end in best]
        drafts = new_drafts


@every_backend
@pytest.mark.parametrize("shift", [-1, 0, 2])
def test_inputs_come_from_the_history_and_padding_stays(target, shift):
    texts, counts = [[*range(20, 26)], [*range(40, 55)]], [4, 2]
    call = accepting(target, texts, [[texts[0][0]], [texts[1][0]]], 4)
    run(target, call)
    target(gather_drafts, call := gathering(target, call._replace(counts=target.tensor(counts, torch.int64)), shift))

    positions = [*range(6 + shift, 10 + shift), UNSET, UNSET, *range(15 + shift, 17 + shift)]
    expected = torch.full((5, 8), UNSET)
    for at, position in enumerate(positions):
        if position != UNSET:
            slots = call.page_table[:, at // 4, position // PAGE] * PAGE + position % PAGE
            expected[:, at] = torch.tensor([(texts[at // 4] * 2)[position], position, position + 1, *slots])
    assert_same(torch.stack([call.ids, call.positions, call.noise_offsets, *call.slots]).cpu(), expected)
    assert call.kv_lens.tolist() == [10 + shift, 17 + shift]
