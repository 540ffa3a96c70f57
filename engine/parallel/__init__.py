"""One engine over several processes: ranks and split prefill."""
