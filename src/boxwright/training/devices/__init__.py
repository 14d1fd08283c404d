"""Device selection and device-specific kernels."""
