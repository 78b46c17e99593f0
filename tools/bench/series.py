"""The shapes of the sweep, in series that vary one thing across the edges of tiles and kernels."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Series:
    """`template` is a benchmark case with {} for each of the values, which rise.

    Time may grow as the value to this `power`. With 0, all the values are the same work.
    """

    template: str
    values: Sequence[int] | Sequence[str]
    power: int = 1

    def cases(self) -> list[str]:
        return [self.template.replace("{}", str(value)) for value in self.values]

    def growth(self, index: int) -> float:
        """How much more work that case can be than the one before it."""
        if self.power == 0:
            return 1
        return (float(self.values[index]) / float(self.values[index - 1])) ** self.power


LLAMA = "32q8kv/d128"
PAGE_SIZES = [0, 1, 7, 16, 64, 544]
TOKENS = [1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 1000]

DECODE = [
    *(
        series
        for cache in ("bf16", "e4m3")
        for series in (
            Series(f"decode/{cache}/{LLAMA}/p64/{{}}x3000", [1, 2, 3, 7, 16, 17, 33, 34, 67, 640]),
            Series(f"decode/{cache}/{LLAMA}/p64/1x{{}}", [63, 65, 129, 257, 1000, 4097, 1310720]),
            Series(f"decode/{cache}/{LLAMA}/p64/200x{{}}", [17, 63, 65, 129, 257, 1000]),
            Series(f"decode/{cache}/{LLAMA}/p{{}}/13x3000", PAGE_SIZES, 0),
            Series(f"decode/{cache}/{{}}q2kv/d128/p16/40x3000", [2, 14, 16, 18, 32, 34, 64, 96]),
            Series(f"decode/{cache}/16q4kv/d{{}}/p16/13x3000", [64, 80, 96, 128, 144, 256, 512]),
        )
    ),
    Series(f"decode/{{}}/{LLAMA}/p16/13x3000", ["bf16", "fp16"], 0),
    Series(f"decode/{{}}/{LLAMA}/p16/13x3000", ["e4m3", "int8"], 0),
    Series("decode/bf16/{}q{}kv/d128/p16/5x3000", [1, 2, 7, 8, 12, 32, 40]),
    Series(f"decode/int4/{LLAMA}/p16/{{}}x3000/channel", [1, 3, 17, 67]),
]

APPEND = [
    *(
        series
        for cache in ("bf16", "e4m3")
        for series in (
            Series(f"append/{cache}/{LLAMA}/p16/1x6000/q{{}}", [1, 2, 4, 5, 8, 9, 32, 33, 500]),
            Series(f"append/{cache}/{LLAMA}/p16/24x3000/q{{}}", [1, 2, 4, 5, 8, 9, 16, 17, 32, 33]),
        )
    ),
    Series(
        f"append/bf16/{LLAMA}/p16/1x{{}}/q{{}}", [31, 128, 129, 500, 1024, 1025, 3000, 40960], 2
    ),
    Series(f"append/bf16/{LLAMA}/p16/{{}}x700/q700", [1, 2, 3, 9, 80]),
    Series(f"append/bf16/{LLAMA}/p{{}}/2x3000/q3000", PAGE_SIZES, 0),
    Series("append/bf16/16q4kv/d{}/p16/2x3000/q3000", [64, 80, 96, 128, 160, 256, 320, 512]),
    Series("append/bf16/{}q4kv/d128/p16/2x3000/q3000", [4, 20, 28, 32, 48, 56]),
    Series(f"append/{{}}/{LLAMA}/p16/2x3000/q3000", ["bf16", "fp16", "e4m3", "int8"], 0),
]

LATENT = [
    Series("mla/bf16/{}q/p64/24x3000", [8, 16, 17, 32, 40, 64, 65, 128]),
    Series("mla/bf16/16q/p64/{}x3000", [1, 2, 3, 17, 67, 133, 1280]),
    Series("mla/bf16/128q/p64/{}x3000", [1, 2, 3, 17, 67, 133]),
    Series("mla/bf16/16q/p64/1x{}", [65, 1000, 8193, 81920]),
    Series("mla/bf16/16q/p64/24x3000/q{}", [1, 2, 3, 4, 5, 8, 32, 33]),
    Series("mla/bf16/128q/p{}/24x3000", PAGE_SIZES, 0),
    Series("mla/{}/128q/p64/24x3000", ["bf16", "fp16"], 0),
]

# The layers are shards of real ones, and gpt-oss's, whose sides are no multiples of 128.
GEMM = [
    series
    for weights in ("int4/g128", "int8/channel", "nvfp4", "fp8")
    for series in (
        Series(f"{weights}/3584x4096/m{{}}", TOKENS),
        Series(f"{weights}/2880x2880/m{{}}", TOKENS),
        Series(f"{weights}/14336x4096/m{{}}", [64, 65, 96, 97, 128, 129, 192, 193, 256, 257]),
        Series(f"{weights}/128x7168/m{{}}", [1, 16, 17, 64, 65, 1000]),
        Series(f"{weights}/{{}}x4096/m12", [768, 2112, 2128, 4224, 4240, 14336, 128256]),
        Series(f"{weights}/4096x{{}}/m12", [512, 528, 1792, 2048, 2064, 10944]),
        Series(f"{weights}/6144x4096/m24{{}}", ["", "/fp16"], 0),
    )
]

ALL_SERIES = [*DECODE, *APPEND, *LATENT, *GEMM]
