"""The router and the scheduler at the pace of GPUs, with no model behind them."""
