"""The public `Camera`, and the `Projection` that turns it into a ray for each pixel."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from xvox.geometry.affines import Floats

DEFAULT_FOV = 30.0
_FIT_MARGIN = 1.06


@dataclass(frozen=True, init=False)
class Camera:
    """The point of view of a picture. Nothing behind ``position`` is drawn.

    Parameters
    ----------
    position, target : three numbers
        The world position (z, y, x) of the eye, and of the point in the middle of the picture.
    up : three numbers
        The world direction (z, y, x) that points up in the picture.
    height : float, optional
        The picture's height in world units. Giving it makes the camera orthographic.
    fov : float, optional
        The vertical field of view of a perspective camera in degrees; 30 if not given.

    Examples
    --------
    >>> Camera(position=(0, 400, 0), target=(0, 0, 0), up=(1, 0, 0), height=250).height
    250.0
    """

    position: tuple[float, ...]
    target: tuple[float, ...]
    up: tuple[float, ...]
    height: float | None
    fov: float | None

    def __init__(
        self,
        position: ArrayLike,
        target: ArrayLike,
        up: ArrayLike,
        height: float | None = None,
        fov: float | None = None,
    ) -> None:
        if height is not None and fov is not None:
            raise ValueError("Give a camera a height (orthographic) or a fov, not both.")
        if height is not None and not 0 < height < math.inf:
            raise ValueError(f"A camera's height must be positive, not {height}.")
        if fov is not None and not 0 < fov < 180:
            raise ValueError(f"A camera's fov must be between 0 and 180 degrees, not {fov}.")
        for name, vector in (("position", position), ("target", target), ("up", up)):
            object.__setattr__(self, name, _parse_vector(name, vector))
        object.__setattr__(self, "height", None if height is None else float(height))
        object.__setattr__(self, "fov", None if fov is None else float(fov))
        _check_aim(self)


def _parse_vector(name: str, vector: ArrayLike) -> tuple[float, ...]:
    values = np.asarray(vector, dtype=np.float64)
    if values.shape != (3,) or not np.isfinite(values).all():
        raise ValueError(f"A camera's {name} must be three finite numbers (z, y, x): {vector!r}.")
    return tuple(values.tolist())


def _check_aim(camera: Camera) -> None:
    sight = np.subtract(camera.target, camera.position)
    if not sight.any():
        raise ValueError(f"A camera's position and target are both {camera.target}; move one.")
    lengths = np.linalg.norm(sight) * np.linalg.norm(camera.up)
    if np.linalg.norm(np.cross(sight, camera.up)) <= 1e-9 * lengths:
        raise ValueError(
            f"A camera's up {camera.up} lies along its line of sight; choose one across it."
        )


@dataclass(frozen=True, eq=False)
class Projection:
    """The rays of a picture, which follow from a camera, a size and the world's handedness.

    At ``depth`` along ``forward``, a pixel is ``pixel + depth * pixel_growth`` wide.
    """

    eye: Floats
    right: Floats
    up: Floats
    forward: Floats
    size: tuple[int, int]
    pixel: float
    pixel_growth: float

    @classmethod
    def from_camera(cls, camera: Camera, size: tuple[int, int], handedness: int) -> "Projection":
        """``handedness`` is +1 where (x, y, z) is right-handed in the real world, else -1."""
        forward = _normalize(np.subtract(camera.target, camera.position))
        # Vectors are stored (z, y, x), which reverses the sign of a cross product.
        right = _normalize(np.cross(camera.up, forward))
        up = np.cross(forward, right)
        if camera.height is not None:
            pixel, growth = camera.height / size[1], 0.0
        else:
            pixel, growth = 0.0, 2 * math.tan(math.radians(camera.fov or DEFAULT_FOV) / 2) / size[1]
        return cls(np.array(camera.position), right * handedness, up, forward, size, pixel, growth)

    def resize(self, size: tuple[int, int]) -> "Projection":
        """Return a projection that covers at least the same picture with another pixel count."""
        wider = max(self.size[0] / size[0], self.size[1] / size[1])
        growth = self.pixel_growth * wider
        return replace(self, size=size, pixel=self.pixel * wider, pixel_growth=growth)

    def select_pixel(self, column: float, row: float) -> "Projection":
        """Return the projection of just this pixel, whose ray then runs along ``forward``."""
        width, height = self.size
        aside = (column - (width - 1) / 2) * self.right - (row - (height - 1) / 2) * self.up
        forward = _normalize(self.forward + aside * self.pixel_growth)
        right = _normalize(self.right - forward * (self.right @ forward))
        up = _normalize(self.up - forward * (self.up @ forward) - right * (self.up @ right))
        eye = self.eye + aside * self.pixel
        return replace(self, eye=eye, right=right, up=up, forward=forward, size=(1, 1))

    def to_view(self, points: Floats) -> Floats:
        """Convert world points to (right, up, depth), measured from the eye."""
        seen: Floats = (points - self.eye) @ np.stack([self.right, self.up, self.forward], axis=1)
        return seen

    def pixel_at(self, depth: Floats) -> Floats:
        return self.pixel + depth * self.pixel_growth


def fit_camera(points: Floats, towards_eye: Floats, up: Floats, aspect: float) -> Camera:
    """Return an orthographic camera that just shows ``points``; ``aspect`` is width / height."""
    right = _normalize(np.cross(towards_eye, up))
    axes = np.stack([right, _normalize(np.cross(right, towards_eye)), _normalize(towards_eye)])
    seen = axes @ (points - points[0]).T
    lows, highs = seen.min(axis=1), seen.max(axis=1)
    center = points[0] + (lows + highs) / 2 @ axes
    eye = center + axes[2] * 2 * np.linalg.norm(points - center, axis=1).max()
    width, height, _ = highs - lows
    return Camera(eye, center, up, height=_FIT_MARGIN * max(height, width / aspect))


def _normalize(vector: Floats) -> Floats:
    return vector / np.linalg.norm(vector)
