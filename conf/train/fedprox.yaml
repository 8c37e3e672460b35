# FedProx: local SGD, pulled back towards the round's weights, which limits drift on unlike clients.
lr: null            # the clients' learning rate; null picks one that suits the privacy mode
epochs: 1           # passes over a client's data in a round
batch_size: 20
proximal: 0.01      # FedProx's mu: adds mu/2 * |w - w_round|^2 to the loss
engine: auto        # auto, layerwise, vmap or loop; the same updates at different speeds
precision: float32  # or bfloat16, for the model's layers; norms, clipping and noise keep full precision
