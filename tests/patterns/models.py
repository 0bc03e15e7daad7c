import math

import torch
from torch import nn


class BasicBlock(nn.Module):
    def __init__(self, narrow, wide):
        super().__init__()
        stride = wide // narrow
        self.conv1 = nn.Conv2d(narrow, wide, 3, stride, 1, bias=False)
        self.bn1, self.relu = nn.BatchNorm2d(wide), nn.ReLU(inplace=True)
        self.conv2, self.bn2 = nn.Conv2d(wide, wide, 3, 1, 1, bias=False), nn.BatchNorm2d(wide)
        projection = nn.Conv2d(narrow, wide, 1, stride, bias=False), nn.BatchNorm2d(wide)
        self.downsample = nn.Sequential(*projection) if stride > 1 else None

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet18(nn.Module):
    """Its layers, at a sixteenth of their width."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4)
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        widths = [4, 4, 4, 8, 8, 16, 16, 32, 32]
        self.blocks = nn.Sequential(*map(BasicBlock, widths, widths[1:]))
        self.fc = nn.Linear(32, 10)

    def forward(self, x):
        features = self.blocks(self.pool(self.relu(self.bn1(self.conv1(x)))))
        return self.fc(features.mean((2, 3)))


class Attention(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.masked = masked

    def forward(self, q, k, v, mask):
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        if self.masked:
            scores = scores.masked_fill(mask, -math.inf)
        return torch.matmul(scores.softmax(-1), v)


def trained(model):
    """In evaluation mode, with statistics and scales that folding has to get right."""
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_()
            module.running_var.uniform_(0.5, 2)
            for parameter in module.parameters():
                nn.init.uniform_(parameter, 0.5, 1.5)
    return model.eval()
