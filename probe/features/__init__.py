"""The features suite: small trainings of every pair of DeepSpeed's features, each judged against plain torch."""
