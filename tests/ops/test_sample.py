"""`sample` on every backend. Given the same seeds, all must draw the same tokens."""

import itertools

import numpy as np
import pytest
import torch
import transformers

import warploom
from tests.ops.harness import EXACT, targets
from tests.ops.sample_cases import processed
from warploom.ops.sample import sample_step
from warploom.ops.sample.reference import gumbel_noise

KERNELS = ("cpu", "portable")


def mixed_settings(target, vocabulary):
    """Each row has its own mix of temperature, top-k and top-p."""
    rows = list(itertools.product([0.0, 0.7, 1.6], [0, 1, 20, 3000], [1.0, 0.9, 0.2]))
    rows = rows if vocabulary < 5000 else rows[1::5]
    temperature, top_k, top_p = zip(*rows, strict=True)
    return {
        "temperature": target.tensor(temperature, torch.float32),
        "top_k": target.tensor(top_k),
        "top_p": target.tensor(top_p, torch.float32),
        "repetition_penalty": 1.3,
        "seen": target.tensor(torch.rand(len(rows), vocabulary) < 0.3, torch.bool),
        "seeds": target.tensor(torch.randint(-(2**62), 2**62, (len(rows),)), torch.int64),
        "offsets": target.tensor(range(len(rows))),
    }


def assert_draws_as_the_reference(target, logits, settings):
    on_cpu = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in settings.items()}
    expected = EXACT(warploom.sample, logits.cpu().double(), **on_cpu)
    assert target(warploom.sample, logits, **settings).tolist() == expected.tolist()


@targets(backends=KERNELS)
@pytest.mark.parametrize("vocabulary", [1, 33, 4099])
def test_each_row_follows_its_own_settings(target, vocabulary):
    is_interpreted = target.backend == "portable" and target.device == "cpu"
    if is_interpreted and vocabulary > 33 and target.dtype != torch.bfloat16:
        pytest.skip("only the first load depends on the dtype")
    settings = mixed_settings(target, vocabulary)
    logits = (target.randn(len(settings["seeds"]), vocabulary + 1) * 2)[:, 1:]
    logits[:, 1::3] = -torch.inf
    assert_draws_as_the_reference(target, logits, settings)


@targets(torch.float32, backends=("cpu",))
def test_top_k_holds_with_ties_sorted_rows_and_few_finite_logits(target):
    row = target.randn(1003) / 4
    logits = torch.stack([row.round(), row.sort().values, row.where(row > 0.6, -torch.inf)]).repeat(32, 1)
    rows = torch.arange(len(logits))
    for top_k in (1, 5, 63, 64, 126, 127):  # Either side of the count of vectors, of 16 lanes and of 8.
        assert_draws_as_the_reference(target, logits, {"top_k": top_k, "seeds": rows, "offsets": rows})


@targets(torch.float32, backends=KERNELS)
@pytest.mark.parametrize("vocabulary", [151_669, 270_001])
def test_large_flat_vocabularies_are_not_cut_short(target, vocabulary):
    if target.backend == "portable" and target.device == "cpu":
        vocabulary //= 20  # The interpreter is slow.
    settings = mixed_settings(target, vocabulary)
    assert_draws_as_the_reference(target, target.randn(len(settings["seeds"]), vocabulary), settings)


@targets(torch.float32, backends=KERNELS)
def test_given_noise_decides(target):
    noise = target.tensor(-torch.empty(12, 1500).exponential_().log(), torch.float32)
    assert_draws_as_the_reference(target, target.randn(12, 1500), {"top_p": 0.6, "noise": noise})


@targets(torch.float32)
def test_ties(target):
    logits = target.tensor([[1, 5, 5, 5, 5, 0]], torch.float32)
    prefers_late = target.tensor([[0, 1, 2, 3, 4, 50]], torch.float32)

    def draw(**settings):
        return target(warploom.sample, logits, noise=prefers_late, **settings).item()

    assert draw() == 5
    assert draw(temperature=0) == 1
    assert draw(top_k=2) == 4
    assert draw(top_k=2, top_p=0.5) == 2
    assert draw(top_p=1e-9) == 1


@targets(torch.float32)
@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5}])
def test_logits_that_are_not_finite(target, settings):
    inf, nan = torch.inf, torch.nan
    rows = [[-inf, -inf, 3, -inf], [0, inf, 1, -inf], [-inf] * 4, [nan] * 4, [1, 9, 2, nan]]
    logits = target.tensor(rows, torch.float32)
    assert target(warploom.sample, logits, **settings).tolist() == [2, 1, -1, -1, -1]
    logits = target.randn(3, 3000)
    logits[1, 2500] = nan
    assert (target(warploom.sample, logits, **settings) < 0).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("settings", "missing"), [
        ({"seeds": torch.tensor([1])}, "offsets"),
        ({"repetition_penalty": 1.1}, "seen"),
        ({"repetition_penalty": torch.ones(1)}, "seen"),
    ]
)
def test_half_a_setting_is_refused(settings, missing):
    with pytest.raises(warploom.InputError, match=f"^{missing}: expected"):
        warploom.sample(torch.zeros(1, 4), **settings)


@targets(torch.float32, backends=("cpu",))
@pytest.mark.parametrize("varying", ["seeds", "offsets"])
def test_draws_follow_the_distribution(target, varying):
    count, shares = 40_000, torch.tensor([0.05, 0.4, 0.15, 0.1, 0.3])
    counters = dict.fromkeys(("seeds", "offsets"), torch.full((count,), 7))
    counters[varying] = torch.arange(count)
    drawn = target(warploom.sample, shares.log().expand(count, 5), top_p=0.8, **counters)
    expected = torch.tensor([0, 0.4, 0.15, 0, 0.3]) / 0.85
    spread = (expected * (1 - expected) / count).sqrt()
    assert ((drawn.bincount(minlength=5) / count - expected).abs() <= 4 * spread).all()


@targets(torch.float32)
def test_a_row_does_not_depend_on_its_batch(target):
    logits, seeds = target.randn(4, 300), target.tensor([5, 6, 7, 8])
    together = target(warploom.sample, logits, seeds=seeds, offsets=seeds)
    assert target(warploom.sample, logits[2:3], seeds=seeds[2:3], offsets=seeds[2:3]) == together[2]


@targets(torch.float32)
def test_without_seeds_draws_follow_the_torch_generator(target):
    logits, draws = target.tensor([[0] * 1000] * 3, torch.float32), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(target(warploom.sample, logits).tolist())
    assert draws[0] == draws[1] != draws[2]


def kept_by_transformers(row, logits, settings, seen, seen_rows, processors, **_):
    """A row's scores, with OpenAI's formula for its two penalties."""
    temperature, top_k, top_p, penalty = (each[row].item() for each in settings)
    min_p, frequency, presence, count_row, bias_row, mask_row = (each[row].item() for each in processors[:6])
    scores, counts = logits[row, None].cpu().double(), processors.counts[count_row].cpu()
    if bias_row >= 0:
        scores += processors.bias[bias_row].cpu()
    scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(seen[seen_rows[row]].cpu().nonzero().T, scores)
    scores -= counts * frequency + (counts > 0) * presence
    if mask_row >= 0:
        allowed = np.unpackbits(processors.bitmask[mask_row].cpu().numpy().view(np.uint8), bitorder="little")
        scores[0, allowed[:len(counts)] == 0] = -torch.inf
    warpers = [
        transformers.TemperatureLogitsWarper(temperature or 1.0),
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper((top_k or len(counts)) if temperature else 1),
        transformers.TopPLogitsWarper(top_p)
    ]
    return transformers.LogitsProcessorList(warpers)(None, scores)[0]


@targets(torch.float32, backends=("reference", *KERNELS))
@pytest.mark.parametrize("vocabulary", [33, 2100, pytest.param(270_001, marks=pytest.mark.gpu)])
def test_processors_keep_what_transformers_keeps(target, vocabulary):
    call = processed(target, vocabulary)
    scores = torch.stack([kept_by_transformers(row, **call) for row in range(len(call["seeds"]))])
    noise = gumbel_noise(call["seeds"].cpu(), call["offsets"].cpu(), vocabulary)
    assert target(sample_step, **call).tolist() == (scores + noise).argmax(1).tolist()
