"""Networks as users write them. The tests copy this file, since importing it installs aliases."""

import MinkowskiEngine as ME
import spconv.pytorch as spconv
import torch
from torch import nn

import ocnn

# Each of these three is one convolution without a bias, so that they can be given equal weights.


class OnNodes(nn.Module):
    def __init__(self, in_channels, out_channels, nempty=True, **others):
        super().__init__()
        self.conv, self.others = (
            ocnn.nn.OctreeConv(in_channels, out_channels, nempty=nempty),
            others,
        )

    def forward(self, data, octree, depth):
        return self.conv(data, octree, depth)


def spconv_layer(in_channels, out_channels):
    return spconv.SubMConv3d(in_channels, out_channels, 3, bias=False)


def minkowski_layer(in_channels, out_channels):
    return ME.MinkowskiConvolution(in_channels, out_channels, 3, dimension=3)


class AtPoints(OnNodes):
    def forward(self, data, octree, depth, query_pts):
        nearest = ocnn.nn.OctreeInterp("nearest", nempty=True)
        return nearest(self.conv(data, octree, depth), octree, depth, query_pts)


class SpconvUNet(nn.Module):
    def __init__(self, num_input_features, num_classes, width=8):
        super().__init__()

        def block(layer):
            return spconv.SparseSequential(layer, nn.BatchNorm1d(width), nn.ReLU())

        self.stem = block(spconv.SubMConv3d(num_input_features, width, 3, indice_key="fine"))
        self.down = block(spconv.SparseConv3d(width, width, 3, 2, 1, indice_key="down"))
        self.up = block(spconv.SparseInverseConv3d(width, width, 3, indice_key="down"))
        self.final = spconv.SubMConv3d(2 * width, num_classes, 1)
        self.never_called = nn.Linear(2, 2)

    def forward(self, x):
        x = self.stem(x)
        joined = torch.cat([x.features, self.up(self.down(x)).features], 1)
        return self.final(x.replace_feature(joined))


class MinkowskiUNet(ME.MinkowskiNetwork):
    def __init__(self, in_channels, out_channels, D=3):
        super().__init__(D)
        self.stem = ME.MinkowskiConvolution(in_channels, 8, 3, dimension=D)
        self.down = ME.MinkowskiConvolution(8, 8, 2, stride=2, dimension=D)
        self.norm, self.relu = ME.MinkowskiBatchNorm(8), ME.MinkowskiReLU()
        self.up = ME.MinkowskiConvolutionTranspose(8, 8, 2, stride=2, dimension=D)
        self.final = ME.MinkowskiConvolution(16, out_channels, 1, bias=True, dimension=D)

    def forward(self, x):
        x = self.relu(self.stem(x))
        return self.final(ME.cat(x, self.up(self.relu(self.norm(self.down(x))))))


def minkowski_classifier(in_channels, out_channels):
    layers = minkowski_layer(in_channels, 8), ME.MinkowskiReLU(), ME.MinkowskiGlobalAvgPooling()
    return nn.Sequential(*layers, ME.MinkowskiLinear(8, out_channels))


class Classifier(OnNodes):
    def forward(self, data, octree, depth):
        return ocnn.nn.octree_global_pool(self.conv(data, octree, depth), octree, depth, True)


# These break the contract.


def without_decoder(in_channels, out_channels):
    return spconv.SparseConv3d(in_channels, out_channels, 2, 2)


def coarse_minkowski(in_channels, out_channels):
    return ME.MinkowskiConvolution(in_channels, out_channels, 2, stride=2, dimension=3)


def fixed_classes(in_channels, out_channels):
    return OnNodes(in_channels, 20)


def fixed_inputs(in_channels, out_channels):
    return OnNodes(1, out_channels)


class WithExtras(OnNodes):
    def forward(self, data, octree, depth):
        return {"logits": self.conv(data, octree, depth)}


class Backbone(SpconvUNet):
    def forward(self, voxel_features, coors, batch_size):
        return voxel_features
