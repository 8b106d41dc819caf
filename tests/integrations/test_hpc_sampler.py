"""HPC-Ops' sampler, against its contract in float64, one row at a time."""

import pytest
import torch

import warploom
from warploom.integrations import hpc

ROWS, VOCABULARY = 48, 301
NONE, BEFORE, AFTER = hpc.SoftmaxPolicy


def gumbel(t):
    return t.tensor(-(-torch.rand(ROWS, VOCABULARY).log()).log(), torch.float32)


def draw(logits, noise, seen, penalty, temperature, k, p, policy):
    penalized = torch.where(logits > 0, logits / (penalty or 1), logits * (penalty or 1))
    scores = torch.where(seen, penalized, logits) / (temperature or 1)
    best, ids = scores.topk(k if 0 < k <= 32 else 32)
    shares = scores.softmax(0)[ids] if policy == BEFORE else best.softmax(0)
    keys = (best + noise[ids]).where(shares.cumsum(0) - shares < (p or 2), -torch.inf)
    return int(ids[keys.argmax()])


def bits_of(mask):
    return torch.stack([mask.cpu() >> bit & 1 for bit in range(8)], 2).flatten(1).bool()


@pytest.mark.parametrize("policy", [BEFORE, AFTER])
def test_every_setting_by_row(t, no_waiting, policy):
    logits, noise = 2 * t.randn(ROWS, VOCABULARY, dtype=torch.float32), gumbel(t)
    choices = [0, 1.3, 3], [0, 0.7, 2], [0, 1, 5, 20, 99], [0, 0.2, 0.6, 0.9]
    settings = [torch.tensor(c)[torch.randint(len(c), (ROWS,))].to(t.device) for c in choices]
    penalty, temperature, k, p = settings
    mask = t.tensor(torch.randint(256, (60, 40)) & torch.randint(256, (60, 40)), torch.uint8)
    slots, seen = t.tensor(torch.randperm(60)[:ROWS]), bits_of(mask)
    with no_waiting():
        ids = hpc.fused_sampler(
            logits, penalty_mask=mask, slot_id=slots, softmax_policy=policy, gumbel_noise=noise,
            repetition_penalty=penalty, temperature=temperature, topk=k, topp=p
        )
    rows = logits.cpu().double(), noise.cpu(), seen[slots.cpu(), :VOCABULARY]
    expected = [draw(*row, policy) for row in zip(*rows, *(s.tolist() for s in settings), strict=True)]
    assert (ids.dtype, ids.tolist()) == (torch.int32, [[token] for token in expected])
    seen[slots.cpu(), expected] = True
    assert torch.equal(bits_of(mask), seen)


def test_only_temperature_reaches_the_whole_vocabulary_and_bans_drafts(t, no_waiting):
    logits, noise = t.randn(ROWS, VOCABULARY, dtype=torch.float32), gumbel(t)
    ranked = (logits / 2 + noise).topk(2).indices
    is_drafted = torch.arange(ROWS, device=t.device) % 2 == 0
    drafts = ranked[:, 0].where(is_drafted, -1)
    with no_waiting():
        plain = hpc.fused_sampler(logits, temperature=2, gumbel_noise=noise, draft_token_ids=drafts)
        bare = hpc.fused_sampler(logits, gumbel_noise=noise)
    assert torch.equal(plain[:, 0].long(), ranked[:, 1].where(is_drafted, ranked[:, 0]))
    in_top_32 = logits >= logits.topk(32).values[:, -1:]
    assert torch.equal(bare[:, 0].long(), (logits + noise).where(in_top_32, -99).argmax(1))


def test_rows_of_one_slot_all_set_their_bits_and_a_topk_of_1_is_greedy(t):
    logits, mask = torch.zeros(3, 16, device=t.device), t.tensor([[0, 1]], torch.uint8)
    logits[[0, 1, 2], [9, 15, 15]] = logits[0, 10:] = 1
    ids = hpc.fused_sampler(logits, penalty_mask=mask, slot_id=t.tensor([0] * 3), topk=1, seed=1)
    assert (ids.tolist(), mask.tolist()) == ([[9], [15], [15]], [[0, 0b10000011]])


def test_a_seed_gives_new_noise_to_each_row_call_and_replay(t):
    def call():
        return hpc.fused_sampler(logits, temperature=1.0, seed=7)

    logits = torch.zeros(4, 100_000, device=t.device)
    hpc.sampler._count_of_draws.cache_clear()  # As in a new process.
    with torch.inference_mode():
        draws = [call()]
    draws.append(call())
    if t.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ids = call()
        for _ in range(2):
            graph.replay()
            draws.append(ids.clone())
    assert len(torch.cat(draws).unique()) == 4 * len(draws)
    hpc.sampler._count_of_draws.cache_clear()
    assert torch.equal(call(), draws[0])


MASK = torch.zeros(2, 2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("options", "message"), [
        ({"seed": 0}, "seed: expected a whole number from 1, or gumbel_noise"),
        ({"topp": 0.9, "topk": 5}, "topp: expected 0, unless topk and softmax_policy"),
        ({"topp": 0.9, "softmax_policy": AFTER}, "topp: expected 0, unless topk"),
        ({"topk": -1}, "topk: expected a whole number from 0"),
        ({"max_topk": 16}, "max_topk: expected 32 or 64"),
        ({"temperature": -1.0}, "temperature: expected a finite number from 0"),
        ({"topk": 5, "draft_token_ids": torch.tensor([1])}, "draft_token_ids: expected None"),
        ({"penalty_mask": MASK}, "penalty_mask and slot_id: expected both or neither"),
        ({"penalty_mask": MASK[:, :1], "slot_id": torch.tensor([0])}, "penalty_mask: .* 16 bits"),
        ({"penalty_mask": MASK, "slot_id": torch.tensor([-1])}, "slot_id: .* from 0 to 1, got -1"),
    ]
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(warploom.InputError, match=f"^{message}"):
        hpc.fused_sampler(torch.zeros(1, 16), **{"seed": 1} | options)
