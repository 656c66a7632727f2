"""The commands that report and repair one source's orientation."""

import json
from argparse import Namespace

import xvox


def conformance(arguments: Namespace) -> None:
    """Print the canonical JSON of the RFC-4 conformance suite. Invalid data exits with 0 too."""
    options = dict(arguments.storage_option)
    report = xvox.validate_orientation(arguments.source, arguments.format, arguments.image, options)
    print(json.dumps(report.to_dict(), indent=2))
