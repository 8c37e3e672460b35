# Fashion-MNIST at 28×28 pixels.
name: fashion_mnist
path: null  # a folder with the four files; null: Debian's dataset-fashion-mnist, then the download cache
download: false  # fetch missing files (31 MB) and check them against their SHA-256
url: https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion  # or a mirror
