"""An `Overlay` in an image's world: its colours and opacity, and its volume at each time."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.grid import Grid
from xvox.geometry.units import duration_ratio_if_known
from xvox.geometry.window import Window
from xvox.render.encode import NO_MIRROR
from xvox.render.scene import ENTRIES, Channel, Transfer, parse_opacity, to_extinction
from xvox.scene.overlays import Overlay
from xvox.scene.palette import Palette
from xvox.scene.sampling import SlicePlane
from xvox.scene.volume import DEFAULT_OPACITY, VolumeLayer

# Each overlay of a kind takes the next of these, so that they can be told apart.
_SIGNED_MAPS = [f"colorbrewer:{name}_r" for name in ("RdBu", "PiYG", "PuOr", "BrBG")]
_UNSIGNED_MAPS = [f"matlab:{name}" for name in ("hot", "winter", "spring", "summer")]
_MASK_COLORS = ("#FF3030", "#30A0FF", "#FFD030", "#30FFB0")
_MIN_NEGATIVE_SHARE = 0.02  # of the highest value; if the lowest is nearer to 0, it is just noise
# Alpha by strength, for an overlay without a threshold. Anatomy shows through an unsigned one.
_SIGNED_RAMP, _UNSIGNED_RAMP = [(0, 0), (0.5, 1)], [(0, 0), (0.5, 0.7)]
# Alpha in 3-D, from the threshold to the strongest value. An opaque rim would hide the peak, and
# give every cluster the threshold's colour.
_CLUSTER_RAMP = [(0, 0.08), (0.5, 0.2), (1, 1)]
_LABEL_OPACITY = 0.5
# In window widths. A value that equals the threshold is shown, despite float32.
_THRESHOLD_TOLERANCE = 5e-5
_TIME_TOLERANCE = 1e-3  # of a step
_WINDOWED = np.linspace(0, 1, ENTRIES)


@dataclass(frozen=True, eq=False)
class OverlayStyle:
    """An overlay's settings, with the defaults filled in. The transfers are for one voxel."""

    window: Window
    flat: Transfer  # for slices and projections
    solid: Transfer
    hidden: tuple[float, float]  # The values between these two are not drawn.
    is_signed: bool
    cmap: Any  # None for labels
    alphas: Sequence[Floats]  # of ``flat`` and ``solid``, before the layer is faded

    def to_rgba(self, values: Any) -> Floats:
        """Return the colours of values in a slice, from 0 to 1, along a new last axis."""
        values = np.asarray(values, np.float64)
        entries = _find_entries(np.nan_to_num((values - self.window.low) / self.window.width))
        alpha = self.flat.alpha[entries] * ((values <= self.hidden[0]) | (values >= self.hidden[1]))
        return np.concatenate([self.flat.colors[entries, :3] / 255, alpha[..., np.newaxis]], -1)


class OverlayLayer:
    """``number`` counts the overlays before this one. ``volume`` is in the image's world."""

    def __init__(self, overlay: Overlay, name: str, number: int, volume: VolumeLayer) -> None:
        if len(volume.channels) > 1:
            raise ValueError(
                f"It has {len(volume.channels)} channels. Select one with isel, or pass each as a "
                "layer of its own."
            )
        self.overlay, self.name, self.volume, self._number = overlay, name, volume, number
        self.units = volume.units if overlay.units is None else overlay.units
        asked = (overlay.cmap, overlay.vmin, overlay.vmax, overlay.window, overlay.threshold)
        self.shows_labels = volume.is_labels and all(option is None for option in asked)
        self.fade = 1.0  # multiplies the alphas
        self._restyled: tuple[Mapping[str, Any], OverlayLayer] | None = None

    def restyle(self, style: Mapping[str, Any]) -> "OverlayLayer":
        """Return the layer with an entry of ``overlay_styles`` applied."""
        if not style:
            return self
        if self._restyled is None or self._restyled[0] != style:
            changes = {key: style[key] for key in ("cmap", "vmin", "vmax") if key in style}
            overlay = replace(self.overlay, **changes)
            layer = OverlayLayer(overlay, self.name, self._number, self.volume)
            layer.fade = style.get("opacity", 1) * style.get("visible", True)
            self._restyled = style, layer
        return self._restyled[1]

    @property
    def may_be_signed(self) -> bool:
        """Air is negative in a CT, but it is not a signal."""
        return not (self.volume.is_ct or isinstance(self.overlay.window, str))

    @property
    def threshold(self) -> float:
        is_whole = self.shows_labels or self.volume.dtype == bool
        return 0.5 if is_whole else self.overlay.threshold or 0

    @cached_property
    def style(self) -> OverlayStyle:
        with name_errors(self.name):
            return self._resolve_style()

    def _resolve_style(self) -> OverlayStyle:
        overlay, volume = self.overlay, self.volume
        opacity: Any = overlay.opacity
        if opacity is None and (self.shows_labels or volume.dtype == bool):
            opacity = _LABEL_OPACITY
        opacity = [(0, opacity)] if isinstance(opacity, float) else opacity
        if self.shows_labels:
            alpha = parse_opacity(opacity)[:, 1].max()
            transfer = volume.get_palette(0).transfer(alpha * self.fade)
            even = [np.full(ENTRIES, alpha)] * 2
            return OverlayStyle(Palette.window, transfer, transfer, (-0.5, 0.5), False, None, even)
        window, is_signed = self._choose_window()
        threshold = self.threshold
        values = window.low + _WINDOWED * window.width
        if opacity is None:
            strengths = np.abs(values) if is_signed else values
            alphas = _choose_alphas(strengths, overlay.threshold, is_signed)
        else:
            alphas = [np.interp(_WINDOWED, *parse_opacity(opacity).T)] * 2
        cmap, colors = self._choose_colors(window, is_signed)
        alphas = [alpha * colors[:, 3] / 255 for alpha in alphas]
        flat, solid = (Transfer(colors, to_extinction(alpha * self.fade)) for alpha in alphas)
        hidden = (-threshold, threshold)
        # Otherwise a strong value of the other sign would get the colour of a weak one.
        if threshold and not is_signed:
            hidden = (-np.inf, threshold)
        elif threshold and window.high <= 0:
            hidden = (-threshold, np.inf)
        return OverlayStyle(window, flat, solid, hidden, is_signed, cmap, alphas)

    def _choose_colors(self, window: Window, is_signed: bool) -> tuple[Any, NDArray[np.uint8]]:
        """Return the colour map, and the colour of each entry."""
        cmap, gamma, number = self.overlay.cmap, self.overlay.gamma, self._number % 4
        values, positions = window.low + _WINDOWED * window.width, _WINDOWED**gamma
        if cmap is None and is_signed:
            # 0 keeps the neutral colour in any window, so that a colour always tells the sign.
            cmap, shares = _SIGNED_MAPS[number], np.abs(values) / np.abs(values).max()
            positions = 0.5 + 0.5 * np.sign(values) * shares**gamma
        elif cmap is None:
            is_mask = self.volume.dtype == bool
            cmap = [_MASK_COLORS[number]] * 2 if is_mask else _UNSIGNED_MAPS[number]
        elif is_signed and window.high > 0:
            ends = np.where(values < 0, window.low, window.high)
            positions = (ends * (values / ends) ** gamma - window.low) / window.width
        return cmap, Transfer.from_colormap(cmap, [(0, 1)]).colors[_find_entries(positions)]

    def _choose_window(self) -> tuple[Window, bool]:
        """Return the window, and whether negative values are as strong as positive ones."""
        overlay, volume = self.overlay, self.volume
        if volume.dtype == bool:
            return Window.between(0, 1), False
        low, high = overlay.vmin, overlay.vmax
        if overlay.window is not None:
            window = Window.parse(overlay.window)
        elif low is not None and high is not None:
            window = Window.between(0, 1)
        else:
            with volume.batch_reads():
                window = volume.choose_window(0)
                # Whoever cuts off the low values wants to see the peaks.
                if overlay.threshold or low is not None:
                    window = Window.between(*volume.get_stats(0).extremes)
            if self.may_be_signed:
                window = _center_if_signed(window, low, high, overlay.threshold or 0)
        window = window.with_ends(low, high)
        return window, self.may_be_signed and window.low < 0

    def find_time(self, clock: VolumeLayer, time: int) -> int | None:
        """Return the overlay's latest volume that has begun when the clock's begins, or None."""
        volume = self.volume
        if volume.time_count == 1 or volume is clock:
            return time % volume.time_count
        if volume.onsets is None or clock.onsets is None:
            return time if volume.time_count == clock.time_count else None
        ratio = duration_ratio_if_known(volume.time_units, clock.time_units)
        starts = volume.onsets if ratio == 1 else volume.onsets * ratio
        steps = np.diff(np.sort(starts)).astype(np.float64)
        ages = (clock.onsets[time] - starts).astype(np.float64) + _TIME_TOLERANCE * steps.min()
        if ages.max() < 0 or ages.min() > steps[-1]:
            return None
        return int(np.where(ages < 0, np.inf, ages).argmin())

    def to_channel(self, time: int, image: Grid, mode: str, plane: SlicePlane | None) -> Channel:
        style, volume = self.style, self.volume
        window = style.window
        steps = image.spacing.min() / volume.grid.spacing.min()
        low, high, zero = ((np.array([*style.hidden, 0]) - window.low) / window.width).tolist()
        # Interpolation would take a voxel that just passes the threshold out of a slice.
        shows_voxels = mode == "plane" and bool(self.overlay.threshold)
        return Channel(
            (volume.name_pyramid(time, 0, plane), self.shows_labels),
            volume.get_pyramid(time, 0, plane),
            window,
            style.solid.scale(steps) if mode in ("dvr", "lod", "iso") else style.flat,
            recode=volume.get_palette(0).entries if self.shows_labels else None,
            hidden=(max(low + _THRESHOLD_TOLERANCE, -1e30), min(high - _THRESHOLD_TOLERANCE, 1e30)),
            mirror=2 * zero if style.is_signed else NO_MIRROR,
            nearest=shows_voxels or volume.is_labels or volume.dtype == bool,
        )


def _find_entries(windowed: Floats) -> NDArray[np.intp]:
    return np.asarray(np.rint(windowed.clip(0, 1) * (ENTRIES - 1)), np.intp)


def _choose_alphas(strengths: Floats, threshold: float | None, is_signed: bool) -> list[Floats]:
    """Return the default alpha of each entry in a slice, and in 3-D."""
    curves: Any = [(0, 1)], _CLUSTER_RAMP
    if threshold is None:
        curves = _SIGNED_RAMP if is_signed else _UNSIGNED_RAMP, DEFAULT_OPACITY
    weakest = threshold or (0 if is_signed else strengths.min())
    span = strengths.max() - weakest
    shares = (strengths - weakest) / span if span > 0 else np.ones_like(strengths)
    return [np.interp(shares, *np.transpose(curve)) for curve in curves]


def _center_if_signed(
    found: Window, vmin: float | None, vmax: float | None, threshold: float
) -> Window:
    """Centre the window of signed values on 0. One end that the user gave sets both."""
    # Slightly negative values are noise, unless they pass the threshold.
    noise = min(_MIN_NEGATIVE_SHARE * abs(found.high), threshold or np.inf)
    if vmin is None and found.low >= -noise:
        return found.with_ends(0, None) if found.low < 0 else found
    if vmin is not None and vmin >= 0:
        return found
    reach = max(-found.low, found.high, threshold)
    reach = -vmin if vmin is not None else vmax if vmax is not None and vmax > 0 else reach
    return Window.between(-reach, reach)


@contextlib.contextmanager
def name_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Cannot show the layer {name!r}. {error}") from error
