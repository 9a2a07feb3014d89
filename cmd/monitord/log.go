package main

import (
	"os"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// newLogger writes one line per event to stderr. The journal adds the time by itself.
func newLogger() *zap.Logger {
	encoding := zap.NewDevelopmentEncoderConfig()
	encoding.ConsoleSeparator = " "
	if os.Getenv("JOURNAL_STREAM") != "" {
		encoding.TimeKey = zapcore.OmitKey
	}
	return zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(encoding), zapcore.Lock(os.Stderr), zap.InfoLevel))
}
