"""Bytes: files, stores, zips, servers, codecs, drafts, locks and scratch space."""
