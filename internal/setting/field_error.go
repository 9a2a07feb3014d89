package setting

import "fmt"

// FieldError is an invalid value of a configuration key. The config package
// uses Key to report the flag or the line.
type FieldError struct {
	// Key is relative to the table that was validated, such as "url" or "loss.atol".
	Key string
	// Index is the 1-based position within an array of tables, or zero.
	Index int
	// Err continues the sentence that starts with Key.
	Err error
}

// Errorf returns a FieldError whose message is key, a space and the formatted text:
//
//	setting.Errorf("grace", "is %v; it must be positive", grace)
func Errorf(key, format string, args ...any) error {
	return &FieldError{Key: key, Err: fmt.Errorf(format, args...)}
}

func (e *FieldError) Error() string { return e.MessageFor(e.Key) }

func (e *FieldError) Unwrap() error { return e.Err }

// MessageFor returns the message with name in place of the key.
func (e *FieldError) MessageFor(name string) string {
	if e.Index > 0 {
		return fmt.Sprintf("%s %d: %v", name, e.Index, e.Err)
	}
	return fmt.Sprintf("%s %v", name, e.Err)
}
