"""Monte Carlo simulation of users through a fitted funnel, with what-if scenarios."""
