"""Learning: the Petastorm loader, networks, trainers and counterfactual policy evaluation."""
