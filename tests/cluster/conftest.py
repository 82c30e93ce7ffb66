from tests.cli.conftest import clean_surroundings
from tests.cluster.helpers import long_llama, usual_batch
from tests.cluster.network import network

__all__ = ["clean_surroundings", "long_llama", "network", "usual_batch"]
