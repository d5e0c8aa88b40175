"""Kernels compiled ahead of time: a folder that Python and C can launch from, with no compiler."""

from tmajit.runtime.bundles.loading import Bundle, load_bundle
from tmajit.runtime.bundles.saving import save_bundle

__all__ = ["Bundle", "load_bundle", "save_bundle"]
