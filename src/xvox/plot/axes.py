"""Draw one tile of a plot into matplotlib axes, whose data coordinates are the world's.

Only the voxels are a raster. This is the one module that imports matplotlib.
"""

from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import ListedColormap, Normalize, to_rgba
from matplotlib.patches import Circle, Patch
from matplotlib.transforms import Affine2D

from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.plot.page import to_straight_alpha
from xvox.plot.tiles import Tile
from xvox.render.scene import Picture
from xvox.scene.annotations import Note, format_length, format_unit, round_length
from xvox.scene.drawing import CROSS_COLOR, choose_ink
from xvox.scene.legend import ColorBar, Entry
from xvox.scene.shapes import Cut

# Names and units come from users and files, so "$" and "_" in them are not markup.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
# Text on the picture gets a dark ground. An outline would turn it into paths in PDF and SVG.
_ON_PICTURE: dict[str, Any] = {
    "color": "white",
    "bbox": {"facecolor": "black", "alpha": 0.6, "linewidth": 0, "pad": 1},
    "textcoords": "offset points",
}
# Each edge's place as fractions of the axes, and the alignment of its letter.
_EDGES = {
    "left": ((0, 0.5), "left", "center"),
    "right": ((1, 0.5), "right", "center"),
    "top": ((0.5, 1), "center", "top"),
    "bottom": ((0.5, 0), "center", "bottom"),
}
_NOTE_POINTS = 8
_SMALL: dict[str, Any] = {**_PLAIN, "fontsize": _NOTE_POINTS, "va": "bottom"}


class AxesPage:
    """The counterpart of `Page`. Without a frame, a scale bar stands in for the ticks."""

    def __init__(self, ax: Axes, tiles: list[Tile], has_frame: bool) -> None:
        if not isinstance(ax, Axes) or ax.name != "rectilinear":
            raise TypeError(
                f"ax must be one ordinary matplotlib Axes, not {type(ax).__name__}. Make one with "
                "plt.subplots(), and pick one if that returns several."
            )
        if len(tiles) > 1:
            raise ValueError(
                f"ax takes one plane, but cuts has {len(tiles)}. Call plot once for each Axes, as "
                "in cuts={'z': [10]}."
            )
        self._ax, self._tile, self._has_frame = ax, tiles[0], has_frame
        self.ink = choose_ink(to_rgba(ax.figure.get_facecolor()))
        plane = self._tile.plane
        # The world axes that run across the picture and up it.
        self._axes = [int(np.abs(direction).argmax()) for direction in (plane.right, plane.up)]
        columns = np.column_stack([plane.right, -plane.up, self._tile.middle])
        self._tile_to_world = Affine2D(np.vstack([columns[self._axes], (0, 0, 1)]))
        self._tile_to_screen = self._tile_to_world + ax.transData

    def draw(
        self,
        pictures: list[Picture],
        cuts: list[list[Cut]],
        cross: Floats | None,
        notes: list[Note],
        bars: list[ColorBar],
        entries: list[Entry],
    ) -> Axes:
        self._draw_picture(pictures[0])
        for cut in cuts[0]:
            self._draw_cut(cut)
        if cross is not None:
            across, up = cross[self._axes]
            self._ax.axvline(across, color=CROSS_COLOR, linewidth=0.6)
            self._ax.axhline(up, color=CROSS_COLOR, linewidth=0.6)
        self._draw_text(notes)
        if not self._has_frame:
            self._ax.set_axis_off()
            self._draw_scale_bar()
        for bar in bars:
            self._draw_color_bar(bar)
        if entries:
            self._draw_legend(entries)
        return self._ax

    def _draw_picture(self, picture: Picture) -> None:
        ax, tile = self._ax, self._tile
        right, down = np.multiply(tile.size, tile.pixel / 2)
        ax.imshow(
            np.asarray(to_straight_alpha(picture)),
            extent=(-right, right, down, -down),
            origin="upper",
            aspect="equal",
            interpolation="none",
            transform=self._tile_to_screen,
        )
        corners = self._tile_to_world.transform(
            [(across, up) for across in (-right, right) for up in (-down, down)]
        )
        low, high = corners.min(axis=0), corners.max(axis=0)
        # An axis is inverted if the world runs against the picture.
        is_inverted = np.array([tile.plane.right, tile.plane.up])[(0, 1), self._axes] < 0
        starts, ends = np.where(is_inverted, (high, low), (low, high))
        ax.set(xlim=(starts[0], ends[0]), ylim=(starts[1], ends[1]))

    def _draw_cut(self, cut: Cut) -> None:
        shapes: PatchCollection | LineCollection
        if cut.is_discs:
            discs = [Circle((across, down), radius) for across, down, radius in cut.parts]
            # The thin edge keeps a tiny disc visible.
            shapes = PatchCollection(discs, color=cut.colors / 255, linewidth=0.3, zorder=2)
        else:
            lines = list(cut.parts.reshape(-1, 2, 2))
            shapes = LineCollection(lines, colors=cut.colors / 255, linewidth=1, capstyle="round")
        shapes.set_transform(self._tile_to_screen)
        self._ax.add_collection(shapes, autolim=False)

    def _draw_text(self, notes: list[Note]) -> None:
        ax, tile = self._ax, self._tile
        unit = f" ({format_unit(tile.units)})" if tile.units else ""
        ax.set_xlabel(WORLD_AXES[self._axes[0]] + unit, **_PLAIN)
        ax.set_ylabel(WORLD_AXES[self._axes[1]] + unit, **_PLAIN)
        for edge, (at, across, up) in _EDGES.items():
            text, inwards = tile.plane.edges[edge], (3 - 6 * at[0], 3 - 6 * at[1])
            turn = 90 * (len(text) > 2 and up == "center")
            ax.annotate(
                text, at, inwards, "axes fraction", ha=across, va=up, rotation=turn, **_ON_PICTURE
            )
        # The notes go between the title and the picture.
        line = 1.25 * _NOTE_POINTS
        ax.set_title(tile.title, pad=rcParams["axes.titlepad"] + line * len(notes), **_PLAIN)
        for row, (text, color) in enumerate(reversed(notes)):
            offset = (0, 2 + row * line)
            ax.annotate(
                text,
                (0.5, 1),
                offset,
                "axes fraction",
                "offset points",
                color=color,
                ha="center",
                **_SMALL,
            )

    def _draw_scale_bar(self) -> None:
        tile = self._tile
        size = np.multiply(tile.size, tile.pixel)
        length = round_length(size[0] / 4)
        end = size / 2 - 0.04 * size.min()
        ends = self._tile_to_world.transform([end - (length, 0), end])
        # The dark line below the white one shows on a light picture.
        for color, width in (("black", 3), ("white", 2)):
            self._ax.plot(*ends.T, color=color, linewidth=width, solid_capstyle="butt")
        text = format_length(length, tile.units)
        self._ax.annotate(text, tuple(ends[1]), (0, 3), ha="right", **_SMALL, **_ON_PICTURE)

    def _draw_color_bar(self, bar: ColorBar) -> None:
        colors = ScalarMappable(
            Normalize(bar.window.low, bar.window.high), ListedColormap(bar.ramp / 255)
        )
        drawn = self._ax.figure.colorbar(colors, ax=self._ax, shrink=0.8)
        drawn.set_label(bar.title, **_PLAIN)

    def _draw_legend(self, entries: list[Entry]) -> None:
        below: dict[str, Any] = {
            "loc": "upper center",
            "bbox_to_anchor": (0.5, 0),
            "borderaxespad": 4.5 if self._has_frame else 0.3,  # to clear the ticks and their label
            "ncols": min(len(entries), 3),
            "frameon": False,
        }
        # Without a layout engine, a legend below the axes could fall off the figure.
        has_room = self._ax.figure.figure.get_layout_engine() is not None
        legend = self._ax.legend(
            [
                Patch(facecolor=color or "none", edgecolor=color and "gray")
                for _, color, _ in entries
            ],
            [""] * len(entries),  # Some versions leave out a label that starts with "_".
            fontsize="small",
            **(below if has_room else {"loc": "lower left"}),
        )
        for text, entry in zip(legend.get_texts(), entries, strict=True):
            text.set(text=entry.text, **_PLAIN)
