"""`octavo bench`"""

from octavo.cli.benches.in_process import LATENCY, THROUGHPUT
from octavo.cli.benches.load import REPORT, SERVE, SWEEP
from octavo.cli.benches.quality import QUALITY

COMMANDS = (SERVE, SWEEP, REPORT, THROUGHPUT, LATENCY, QUALITY)
