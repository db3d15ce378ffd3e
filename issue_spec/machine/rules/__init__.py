"""The rules, a file for each stage of an op's way. Each imports only those listed before it.

capacity, waiting, journal, settling, admitting, issuing, nesting, endings.
"""
