"""How fast a point will be: five-phase factors, an analytic model, and XGBoost on top of both."""
