"""Person re-identification: frames and boxes in, matches out."""

import logging

from reid_engine._embeddings import Embeddings, Status
from reid_engine._engine import Counters, Engine
from reid_engine._extractor import Extractor
from reid_engine._frame import Frame
from reid_engine._gallery import Archive, Gallery, Match, Row
from reid_engine._identities import Identities, Identity, IdentityStatistics, Visit
from reid_engine._native import DeviceError, FormatError, PolicyError, __version__
from reid_engine._ticket import Ticket

__all__ = [
    "Archive",
    "Counters",
    "DeviceError",
    "Embeddings",
    "Engine",
    "Extractor",
    "FormatError",
    "Frame",
    "Gallery",
    "Identities",
    "Identity",
    "IdentityStatistics",
    "Match",
    "PolicyError",
    "Row",
    "Status",
    "Ticket",
    "Visit",
    "__version__",
]

# Without a handler, Python would print warnings itself.
logging.getLogger(__name__).addHandler(logging.NullHandler())
