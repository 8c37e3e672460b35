# All 70,000 Fashion-MNIST images at 14×14 pixels and 16 grey levels. It ships in the package.
name: fashion_mini
