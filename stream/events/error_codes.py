"""The codes for why a record is rejected; 0 means valid. They are plain integers so that kernels can use them."""

# The record cannot be parsed.
TOO_LARGE, NOT_JSON, NOT_AN_OBJECT, TOO_DEEP, WRONG_FIELD_COUNT, BAD_QUOTES = range(1, 7)
# The event is incomplete, or a value is out of range.
MISSING_FIELD, MISSING_PERSON, BAD_TYPE, BAD_TIME, TOO_EARLY, TOO_LATE, BAD_AMOUNT = range(7, 14)
# One field is malformed. These codes are also stored in `FieldTable.flags`.
NESTED, TOO_LONG, NOT_UTF8, NOT_AN_ID, ROUNDED_ID = range(14, 19)
# A list that the mapping iterates over exceeds `MAX_ARRAY_ITEMS`.
TOO_MANY_ITEMS = 19
# A value has two readings.
AMBIGUOUS_TIME, AMBIGUOUS_AMOUNT = 24, 25
