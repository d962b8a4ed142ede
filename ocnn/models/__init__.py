"""Networks for classification, segmentation and shape generation."""

from ocnn.models.autoencoder import AutoEncoder
from ocnn.models.hrnet import HRNet
from ocnn.models.image2shape import Image2Shape
from ocnn.models.lenet import LeNet
from ocnn.models.ounet import OUNet
from ocnn.models.resnet import ResNet
from ocnn.models.segnet import SegNet
from ocnn.models.unet import UNet

__all__ = ["AutoEncoder", "HRNet", "Image2Shape", "LeNet", "OUNet", "ResNet", "SegNet", "UNet"]
