"""napari's layers, and the arrays and tables behind them."""
