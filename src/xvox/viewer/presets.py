"""How tissues look in a CT. Each preset also has the window of its name."""

from typing import NamedTuple


class Preset(NamedTuple):
    cmap: list[str]
    opacity: list[tuple[float, float]]
    threshold: float


PRESETS = {
    "bone": Preset(
        ["#000000", "#7a3b1e", "#e3c9a0", "#fff6e0", "#ffffff"],
        [(0, 0), (0.36, 0), (0.5, 0.3), (1, 0.9)],
        300,
    ),
    "soft-tissue": Preset(
        ["#e8b48c", "#dca078", "#b8483c", "#e08868", "#fff4e0"],
        [(0, 0), (0.1, 0), (0.3, 0.04), (0.55, 0.25), (1, 0.7)],
        -100,
    ),
    "lung": Preset(
        ["#000000", "#4a78b4", "#dca0a8", "#ffe4dc", "#ffffff"],
        [(0, 0), (0.28, 0), (0.36, 0.006), (0.55, 0.06), (0.7, 0.06), (0.78, 0), (1, 0)],
        -500,
    ),
    "vessels": Preset(
        ["#400000", "#b01810", "#f04828", "#ffb890", "#fff8ec"],
        [(0, 0), (0.22, 0), (0.42, 0.35), (1, 0.9)],
        180,
    ),
}
