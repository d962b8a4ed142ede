"""The import paths that other people's programs and pickles use."""

import importlib
import inspect

import pytest

import ocnn

EXPORTED = {
    "nn.octree_conv": "OctreeConv OctreeDeconv",
    "nn.octree_conv_t": "OctreeConvTriton OctreeConvT convert_conv_triton",
    "nn.octree_conv_s": "OctreeConvK1 OctreeConvK2 OctreeDeconvK2",
    "nn.octree_dwconv": "OctreeDWConv",
    "nn.octree_gconv": "OctreeGroupConv",
    "nn.octree_pool": "octree_max_pool octree_max_unpool octree_avg_pool octree_global_pool "
    "OctreeMaxPool OctreeMaxUnpool OctreeAvgPool OctreeGlobalPool",
    "nn.octree_interp": "octree_nearest_pts octree_linear_pts OctreeInterp OctreeUpsample",
    "nn.octree_norm": "OctreeBatchNorm OctreeGroupNorm OctreeInstanceNorm OctreeNorm",
    "nn.octree_drop": "OctreeDropPath DropPath",
    "nn.octree_pad": "octree_pad octree_depad",
    "nn.octree_align": "search_value octree_align",
    "nn.octree2col": "octree2col col2octree",
    "nn.octree2vox": "octree2voxel Octree2Voxel",
    "modules.modules": "InputFeature FcBnRelu Conv1x1 Conv1x1Bn Conv1x1BnRelu Conv1x1Gn "
    "Conv1x1GnRelu OctreeConvBn OctreeConvBnRelu OctreeDeconvBnRelu OctreeConvGn "
    "OctreeConvGnRelu OctreeDeconvGnRelu",
    "modules.resblocks": "OctreeResBlock OctreeResBlock2 OctreeResBlockGn OctreeResBlocks",
} | {
    f"models.{name.lower()}": name
    for name in [
        "LeNet",
        "ResNet",
        "SegNet",
        "UNet",
        "HRNet",
        "AutoEncoder",
        "OUNet",
        "Image2Shape",
    ]
}


@pytest.mark.parametrize("package_name", ["nn", "modules", "models"])
def test_a_package_exports_exactly_the_names_of_its_modules(package_name):
    package = getattr(ocnn, package_name)
    expected = {
        name: getattr(importlib.import_module(f"ocnn.{path}"), name)
        for path, names in EXPORTED.items()
        if path.startswith(f"{package_name}.")
        for name in names.split()
    }
    assert {name: getattr(package, name) for name in package.__all__} == expected


def test_names_that_a_function_and_a_module_share():
    for name in ("octree_pad", "octree_align", "octree2col"):
        assert inspect.isfunction(getattr(ocnn.nn, name))
    for name in ("octree_conv", "octree_dwconv", "kernels"):
        assert inspect.ismodule(getattr(ocnn.nn, name))
