"""The pass that turns one program into tasks for a cluster's workers, and the boxing between."""
