"""Tables: CSV, TSV, Parquet and xlsx files as clients' examples. Their libraries load on first use."""

from fedpriv.data.table.rows import decode_predictions, encode_rows

__all__ = ["decode_predictions", "encode_rows"]
