"""The constants of Philox 4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", 2011)."""

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)  # of words 0 and 2
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
