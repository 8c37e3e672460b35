# The settings that `fedpriv audit` adds to config.yaml.
audit:
  attacks: [canaries,membership,inversion,memorisation,leaks]  # which to run
  canaries: 1000  # how many; at most one for each trainable weight
  unit: null  # what a canary is, user or record; null follows the headline guarantee
  tier: null  # the tier that canaries join, under personal budgets; null is the loosest
  inversion_steps: 200  # of the gradient inversion's optimiser
