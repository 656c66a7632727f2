"""Draw a scene with each renderer.

Each ``with_*`` function returns ``draw(degrees)``, which renders one frame from that angle, reads
it back and returns its grey values as a (height, width) array. xvox and VTK also take
``converged=True``, for eight samples a voxel.
"""

import numpy as np
from scene import SIZE


def xvox_view(scene, array=None, **options):
    import xvox

    if array is None:
        array = xvox.create_voxeldata(scene.values, dims="kji", spacing=scene.spacing)
    low, high = scene.window
    return array.vox.render(
        scene.mode,
        window=((low + high) / 2, high - low),
        opacity=[((value - low) / (high - low), alpha) for value, alpha in scene.opacity],
        threshold=scene.threshold,
        camera=xvox_camera(scene, 0),
        size=scene.size,
        shading=scene.shaded,
        background=scene.background,
        annotations=False,
        **options,
    )


def xvox_camera(scene, degrees):
    import xvox

    eye, target = scene.aim(degrees)
    return xvox.Camera(eye[::-1], target[::-1], (1, 0, 0), height=scene.height)


def with_xvox(scene, **options):
    view = xvox_view(scene, **options)
    with view._model.lease.acquire(view._model.layout) as renderer:
        marcher = renderer.marcher

    def draw(degrees, converged=False):
        marcher.converged = converged
        view.update(camera=xvox_camera(scene, degrees))
        picture = view.snapshot()
        assert view.stats["levels_drawn"] == [0]
        return picture[..., 0]

    return draw


def with_vtk_gpu(scene):
    from vtkmodules.vtkRenderingVolume import vtkGPUVolumeRayCastMapper

    return _with_vtk(scene, vtkGPUVolumeRayCastMapper(use_jittering=False), True)


def with_vtk_cpu(scene):
    from vtkmodules.vtkRenderingVolume import vtkFixedPointVolumeRayCastMapper

    return _with_vtk(scene, vtkFixedPointVolumeRayCastMapper(), False)


VTK_MODULES = ("vtkmodules.vtkRenderingOpenGL2", "vtkmodules.vtkRenderingVolumeOpenGL2")


def _vtk_property(scene, has_isosurfaces):
    from vtkmodules.vtkCommonDataModel import vtkPiecewiseFunction
    from vtkmodules.vtkRenderingCore import vtkColorTransferFunction, vtkVolumeProperty

    greys, points = zip(scene.window, (0, 1), strict=True), scene.opacity
    if scene.mode != "dvr":
        # VTK multiplies the maximum by its opacity, so a plain MIP needs an opacity of 1.
        points = [(end, 1) for end in scene.window]
    if scene.mode == "iso":
        greys = [(end, 0.85) for end in scene.window]
        points = points if has_isosurfaces else [(scene.threshold - 1, 0), (scene.threshold, 1)]
    grey, opacity = vtkColorTransferFunction(), vtkPiecewiseFunction()
    for value, level in greys:
        grey.AddRGBPoint(value, level, level, level)
    for point in points:
        opacity.AddPoint(*point)
    look = vtkVolumeProperty(shade=scene.shaded, ambient=0.25, diffuse=0.75)
    look.specular, look.specular_power = 0.2, 32
    look.SetColor(grey)
    look.SetScalarOpacity(opacity)
    look.SetScalarOpacityUnitDistance(min(scene.spacing))
    look.SetInterpolationTypeToLinear()
    look.GetIsoSurfaceValues().SetValue(0, scene.threshold)
    return look


def _with_vtk(scene, mapper, has_isosurfaces):
    from vtkmodules import vtkRenderingCore as core
    from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
    from vtkmodules.vtkCommonCore import vtkUnsignedCharArray
    from vtkmodules.vtkCommonDataModel import vtkImageData

    image = vtkImageData(dimensions=scene.values.shape[::-1], spacing=scene.spacing[::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(scene.values.ravel()))
    mapper.SetInputData(image)
    mapper.SetAutoAdjustSampleDistances(False)
    mapper.SetImageSampleDistance(1.0)
    if scene.mode == "mip":
        mapper.SetBlendModeToMaximumIntensity()
    if scene.mode == "minip":
        mapper.SetBlendModeToMinimumIntensity()
    if scene.mode == "mean":
        mapper.SetBlendModeToAverageIntensity()
    if scene.mode == "iso" and has_isosurfaces:
        mapper.SetBlendModeToIsoSurface()
    width, height = scene.size
    renderer, window = core.vtkRenderer(background=scene.background), core.vtkRenderWindow()
    renderer.AddVolume(
        core.vtkVolume(mapper=mapper, property=_vtk_property(scene, has_isosurfaces))
    )
    lamp = core.vtkLight(position=(-0.32, 0.48, 0.8168), ambient_color=(1, 1, 1))
    lamp.SetLightTypeToCameraLight()
    renderer.AddLight(lamp)
    window.SetOffScreenRendering(True)
    window.SetMultiSamples(0)
    window.SetSize(width, height)
    window.AddRenderer(renderer)
    camera, pixels = renderer.GetActiveCamera(), vtkUnsignedCharArray()
    camera.SetParallelProjection(True)
    camera.SetParallelScale(scene.height / 2)

    def draw(degrees, converged=False):
        camera.position, camera.focal_point = map(tuple, scene.aim(degrees))
        camera.SetViewUp(0, 0, 1)
        mapper.SetSampleDistance(round(scene.step(degrees, converged), 3))
        renderer.ResetCameraClippingRange()
        window.Render()
        window.GetRGBACharPixelData(0, 0, width - 1, height - 1, 1, pixels)
        return vtk_to_numpy(pixels).reshape(height, width, 4)[::-1, :, 0].copy()

    draw.window = window
    return draw


def with_pygfx(scene):
    """Draw a MIP. pygfx has no DVR, and chooses its own step (0.8 mm in the reference scene)."""
    import pygfx
    from rendercanvas.offscreen import RenderCanvas

    canvas = RenderCanvas(size=(SIZE, SIZE), pixel_ratio=1)
    renderer = pygfx.WgpuRenderer(canvas, pixel_ratio=1, ppaa="none")
    material = pygfx.VolumeMipMaterial(clim=scene.window, interpolation="linear")
    world = pygfx.Scene()
    world.add(pygfx.Background.from_color("black"))
    world.add(pygfx.Volume(pygfx.Geometry(grid=pygfx.Texture(scene.values, dim=3)), material))
    camera = pygfx.OrthographicCamera(scene.height, scene.height, depth_range=(1, 4 * scene.height))
    camera.world.reference_up = (0, 0, 1)
    canvas.request_draw(lambda: renderer.render(world, camera))

    def draw(degrees):
        camera.world.position, target = scene.aim(degrees)
        camera.look_at(target)
        return np.asarray(canvas.draw())[..., 0]

    return draw


def stretched(scene, degrees, picture):
    """Enlarge the volume's outline in a picture by one pixel, as VTK's CPU ray caster does."""
    from scipy.ndimage import affine_transform

    tall, deep, wide = np.multiply(scene.values.shape, scene.spacing) * SIZE / scene.height
    turn = np.radians(degrees)
    outline = np.minimum([tall, abs(wide * np.cos(turn)) + abs(deep * np.sin(turn))], SIZE)
    return affine_transform(picture, 1 - 1 / outline, (SIZE - 1) / 2 / outline, order=1)


def difference(ours, theirs, background=0):
    """Return the mean difference in grey levels, ignoring pixels that are background in both."""
    lit = (ours != background) | (theirs != background)
    return np.abs(ours.astype(float) - theirs)[lit].mean() if lit.any() else np.inf
