"""Rebuild every published table and figure from the records in results/.

Run from the project's root: python -m scripts.publish
"""
