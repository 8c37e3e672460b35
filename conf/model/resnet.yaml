# A residual network with GroupNorm, for images.
name: resnet
channels: 16  # in the first of three stages; each later stage doubles them
blocks: 1  # in a stage: 1 is ResNet-8, 3 is ResNet-20
