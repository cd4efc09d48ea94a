"""Results of experiments: `Runs`, statistics over seeds, tables, plots, and SVRPG's theory."""
