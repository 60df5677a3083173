"""The course of a row that trains: its measured steps, its report, and then its checks."""
