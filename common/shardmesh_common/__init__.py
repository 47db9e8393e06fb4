"""What every service shares: channels, credentials, telemetry, logging and errors."""
