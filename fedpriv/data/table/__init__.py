"""Tables: CSV, TSV, Parquet and xlsx files as clients' examples. Their libraries load on first use."""
