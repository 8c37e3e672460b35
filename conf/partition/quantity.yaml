# Uneven sizes with the same mix of labels.
name: quantity
alpha: 0.5  # smaller is more uneven
