"""Linear recurrences over tokens: state-space models and linear attention."""
