"""The one way from a net to its parts, for what no public call shows, such as a BF16 product."""


def learner_of(net):
    return net._learner


def backend_of(net):
    return learner_of(net).backend


def model_of(net):
    return learner_of(net).model


def objective_of(net, *request):
    """That of the cached batch."""
    return learner_of(net).objective(*request)
