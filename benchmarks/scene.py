"""The reference scene, and a way to draw it with each renderer.

Each function takes the volume and a mode, and returns ``draw(degrees)``, which renders one frame
from that angle, reads it back and returns its grey values as a (height, width) array.
"""

import math
from importlib import metadata

import numpy as np

SIZE = 512
HEIGHT_MM = 250.0
DISTANCE_MM = 400.0
OPACITY = [(0, 0.0), (60, 0.0), (255, 0.3)]
_TEMPLATE = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"


def load_volume():
    """The 1 mm MNI152 T1 as stored: uint8, indexed (z, y, x)."""
    import nibabel

    image = nibabel.load(metadata.distribution("nilearn").locate_file(_TEMPLATE))
    return np.ascontiguousarray(image.dataobj.get_unscaled().T)


def _aim(volume, degrees):
    """The eye and the target as (x, y, z), with voxel centres on whole millimetres."""
    target = (np.array(volume.shape[::-1]) - 1) / 2
    turn = math.radians(degrees)
    return target + DISTANCE_MM * np.array([math.sin(turn), math.cos(turn), 0]), target


def xvox_view(volume, mode):
    import xvox

    array = xvox.create_voxeldata(volume, dims="kji", spacing=(1, 1, 1), orientation="RAS")
    return array.vox.render(
        mode,
        window=(127.5, 255),
        opacity=[(value / 255, alpha) for value, alpha in OPACITY],
        size=(SIZE, SIZE),
        shading=False,
        annotations=False,
    )


def xvox_camera(volume, degrees):
    import xvox

    eye, target = _aim(volume, degrees)
    return xvox.Camera(eye[::-1], target[::-1], (1, 0, 0), height=HEIGHT_MM)


def with_xvox(volume, mode):
    view = xvox_view(volume, mode)

    def draw(degrees):
        view.update(camera=xvox_camera(volume, degrees))
        picture = view.snapshot()
        assert view.stats["levels_drawn"] == [0]
        return picture[..., 0]

    draw.driver = view.stats["adapter"]
    return draw


def with_vtk_gpu(volume, mode):
    import vtk

    mapper = vtk.vtkGPUVolumeRayCastMapper()
    mapper.SetUseJittering(False)
    return _with_vtk(volume, mode, mapper)


def with_vtk_cpu(volume, mode):
    import vtk

    return _with_vtk(volume, mode, vtk.vtkFixedPointVolumeRayCastMapper())


def _vtk_property():
    import vtk

    grey, opacity = vtk.vtkColorTransferFunction(), vtk.vtkPiecewiseFunction()
    grey.AddRGBPoint(0, 0, 0, 0)
    grey.AddRGBPoint(255, 1, 1, 1)
    look = vtk.vtkVolumeProperty()
    look.SetColor(grey)
    look.SetScalarOpacity(opacity)
    look.SetScalarOpacityUnitDistance(1.0)
    look.SetInterpolationTypeToLinear()
    look.ShadeOff()
    return look, opacity


def _with_vtk(volume, mode, mapper):
    import vtk
    from vtk.util.numpy_support import numpy_to_vtk, vtk_to_numpy

    image = vtk.vtkImageData(dimensions=volume.shape[::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(volume.ravel(), deep=True))
    mapper.SetInputData(image)
    mapper.SetAutoAdjustSampleDistances(False)
    mapper.SetSampleDistance(1.0)
    mapper.SetImageSampleDistance(1.0)
    look, opacity = _vtk_property()
    # VTK multiplies a maximum by its opacity, so the plain maximum needs an opacity of 1.
    for point in OPACITY if mode == "dvr" else [(0, 1.0), (255, 1.0)]:
        opacity.AddPoint(*point)
    if mode == "mip":
        mapper.SetBlendModeToMaximumIntensity()
    renderer, window = vtk.vtkRenderer(), vtk.vtkRenderWindow()
    renderer.AddVolume(vtk.vtkVolume(mapper=mapper, property=look))
    window.SetOffScreenRendering(True)
    window.SetMultiSamples(0)
    window.SetSize(SIZE, SIZE)
    window.AddRenderer(renderer)
    camera, pixels = renderer.GetActiveCamera(), vtk.vtkUnsignedCharArray()
    camera.SetParallelProjection(True)
    camera.SetParallelScale(HEIGHT_MM / 2)

    def draw(degrees):
        eye, target = _aim(volume, degrees)
        camera.SetPosition(*eye)
        camera.SetFocalPoint(*target)
        camera.SetViewUp(0, 0, 1)
        renderer.ResetCameraClippingRange()
        window.Render()
        window.GetRGBACharPixelData(0, 0, SIZE - 1, SIZE - 1, 1, pixels)
        return vtk_to_numpy(pixels).reshape(SIZE, SIZE, 4)[::-1, :, 0].copy()

    window.Render()
    lines = window.ReportCapabilities().splitlines()
    draw.driver = next(
        line.partition(":")[2].strip() for line in lines if "renderer string" in line
    )
    return draw


def with_pygfx(volume, mode):
    """pygfx has no DVR material, and picks its own step: 0.8 mm for this volume."""
    import pygfx
    from rendercanvas.offscreen import RenderCanvas

    assert mode == "mip"
    canvas = RenderCanvas(size=(SIZE, SIZE), pixel_ratio=1)
    renderer = pygfx.WgpuRenderer(canvas, pixel_ratio=1, ppaa="none")
    material = pygfx.VolumeMipMaterial(clim=(0, 255), interpolation="linear")
    scene = pygfx.Scene()
    scene.add(pygfx.Background.from_color("black"))
    scene.add(pygfx.Volume(pygfx.Geometry(grid=pygfx.Texture(volume, dim=3)), material))
    camera = pygfx.OrthographicCamera(HEIGHT_MM, HEIGHT_MM, depth_range=(1, 2 * DISTANCE_MM))
    camera.world.reference_up = (0, 0, 1)
    canvas.request_draw(lambda: renderer.render(scene, camera))

    def draw(degrees):
        eye, target = _aim(volume, degrees)
        camera.world.position = eye
        camera.look_at(target)
        return np.asarray(canvas.draw())[..., 0]

    draw.driver = renderer.device.adapter.info["device"]
    return draw
