# A built-in network or your own, starting from weights that you saved.
name: checkpoint
path: null  # a safetensors file, or a run folder
network: auto  # the built-in model that the weights are for
_target_: null  # or your own class, as my_module.MyNet
arguments: {}  # the network's settings, as +model.arguments.width=64
tune: auto  # probe (the last Linear layer), lora or full; auto is full
rank: 8  # of LoRA's update, scale * B A
scale: 1.0  # peft's lora_alpha over the rank
targets: []  # the layers that LoRA adapts; [] is every Linear and Conv2d before the last
freeze_a: false  # train B alone, so that the mean of clients' updates is the mean of their products
digest: null  # SHA-256 that the file must have; null records it
