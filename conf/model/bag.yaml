# A linear model on a text's token counts.
name: bag
