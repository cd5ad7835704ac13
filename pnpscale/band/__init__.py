"""Three-valued decisions, their certificate, and metrics."""

from pnpscale.band.certificate import cases_needed, certify
from pnpscale.band.decision import Band

__all__ = ["Band", "cases_needed", "certify"]
