# Uneven sizes with the same mix of labels. Every client gets at least one example.
name: quantity
alpha: 0.5  # smaller is more uneven
