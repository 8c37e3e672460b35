# @package _global_
# The most accurate recipe found for Fashion-MNIST with 1,000 Dirichlet(0.5) clients, at user-level ε = 4.
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /model: scatter
  - _self_
client: 1000
privacy:
  accountant: pld
train:
  lr: 0.1
  batch_size: 8
server:
  lr: 0.1
