"""The paper's robust accuracies for LeNet-5, in percent: MNIST, then Fashion-MNIST."""

# Tables 2 and 4, under DeepFool, BIM and MIM.
SAME_ATTACK = {
  "resistant": ((11.7, 85.4, 89.9), (38.3, 68.4, 61.9)),
  "twinfuzz": ((77.7, 89.9, 90.4), (71.2, 81.1, 83.1)),
  "robot": ((55.6, 87.2, 89.1), (57.3, 73.1, 69.9)),
  "adapt": ((26.0, 80.1, 63.9), (41.4, 60.5, 59.1)),
  "dlfuzz": ((12.3, 52.0, 40.7), (30.0, 24.5, 24.7)),
  "deepxplore": ((14.2, 60.3, 51.3), (32.3, 53.6, 50.0)),
  "NoAM": ((44.7, 87.0, 90.2), (58.9, 71.5, 66.4)),
  "NoSS": ((42.1, 87.2, 89.5), (55.4, 72.5, 67.9)),
  "NoLIB": ((49.5, 82.1, 88.4), (51.4, 69.9, 63.4)),
}
# Table 3, for the pairs of attacks in `measures.CROSSED`.
ACROSS_ATTACKS = {
  "twinfuzz": ((62.5, 87.0, 89.8), (62.6, 74.2, 70.3)),
  "robot": ((30.5, 79.5, 86.5), (40.9, 52.0, 43.0)),
}
