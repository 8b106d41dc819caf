"""The tests whose call the Hopper backend is meant to decline, and why. Any other test that it declines fails."""

import os

_WIDE_GROUPS = ("int4_64", "int4_128", "zeros_64", "zeros_128", "mxfp4")

# From a part of the reason to parts of the tests' ids.
DECLINED = {
    "not to be empty": ("attention-fp8_unscaled_no_keys", "attention-no_batch", "attention-no_keys"),
    "one head dim": ("-fp8_odd_sizes", "-odd_dims", "-decode_ratio_7", "-decode_ratio_40", "-dim_576_512", "-dim_512"),
    "on both sides": ("hopper-float32", "linear-router"),
    "aligned to 16 bytes": ("test_rows_at_odd_addresses", "test_sizes_of_zero"),
    "weights in bfloat16, int8, int4 or MXFP4": ("-fp8-hopper", "-blocks-hopper"),
    "MXFP4's scales to have no padding": ("-mxfp4-hopper",),
    "int8 weights to have a scale for each row": ("-int8_128-hopper",),
    "groups' scales, that are aligned": (
        "test_many_programs_and_rounds[38-32-", "[70-20000-", "[8200-1056-",
        *(f"-{depth}-{gated}-{form}" for depth in (20096, 1152) for gated in (False, True) for form in _WIDE_GROUPS)
    ),
    "it needs 1 to": ("test_sizes_of_zero",),
}


def is_expected(refusal):
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    return any(reason in refusal and any(part in test for part in parts) for reason, parts in DECLINED.items())
